"""What all services share: records, specs, Protocols and the episode loop. No gRPC, no torch."""
