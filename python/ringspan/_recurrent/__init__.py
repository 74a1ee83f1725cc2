"""Convolutions and recurrences on shards. docs/recurrent.md has the method."""
