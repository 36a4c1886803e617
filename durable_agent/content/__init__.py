"""What an approval asks about, laid out by the same code wherever a person reads it."""
