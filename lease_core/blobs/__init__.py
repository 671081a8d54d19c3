"""Large values and folders, named by their content. Free of gRPC."""
