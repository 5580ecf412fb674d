"""Deciding what runs where, and where its buffers lie, for one set of input shapes."""
