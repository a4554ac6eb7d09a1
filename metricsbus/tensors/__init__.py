"""Where a batch's sequences are, and copies between the host and a device."""
