"""The one definition of each metric, shared by the loss core and the TRL adapters; and the alerts."""
