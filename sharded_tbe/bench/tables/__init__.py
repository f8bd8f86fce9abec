"""`sharded-tbe bench`: our tables beside FBGEMM's, alone and in a whole train step."""
