"""The program that runs in each container. It loads no gRPC, so that it starts quickly and stays small."""
