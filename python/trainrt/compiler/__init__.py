"""The passes that turn a traced graph into kernels. `pipeline` lists them in order."""
