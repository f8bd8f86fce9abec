"""Plans where embedding tables live, from a sample of their ids."""
