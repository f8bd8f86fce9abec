"""`sharded-tbe serve`: an export behind the Open Inference Protocol."""
