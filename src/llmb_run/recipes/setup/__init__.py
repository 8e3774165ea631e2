"""Installing what an outside recipe declares, as one transaction."""
