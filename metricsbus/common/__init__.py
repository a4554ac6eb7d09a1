"""What every floor uses: the values that leave training, warnings, and temporary patches."""
