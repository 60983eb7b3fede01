"""Rules that read the ledger and never change it."""
