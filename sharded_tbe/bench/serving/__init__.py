"""`sharded-tbe bench serving`: lookups and the server, each beside a plain use of FBGEMM."""
