"""Deciding where quantizers go. Traces give advice here, and are never executed."""
