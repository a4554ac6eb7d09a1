"""Statistics, the recorder, the exchange between ranks and sample selection."""
