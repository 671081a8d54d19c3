"""What every part of Leaselet shares. Private: programs import `leaselet`."""
