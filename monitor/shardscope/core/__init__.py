"""The plain values that every stage shares. It needs only numpy, and imports no sibling."""
