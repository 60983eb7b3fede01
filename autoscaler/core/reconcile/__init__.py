"""The steps that change the ledger to match the set points."""
