"""What all services share on the wire: messages, errors, channels and serving."""
