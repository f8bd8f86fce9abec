"""How reading uses the host's cores: worker processes, and threads that run ahead."""
