"""What several services share: spaces, specs, records, notices, errors and the Protocols."""
