"""The gRPC contracts of policyfuzz and the code generated from them."""
