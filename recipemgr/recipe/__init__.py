"""From text to validated modifiers, and back."""
