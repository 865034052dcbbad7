"""The commands: one small module each, rendering, and errors turned into exit codes."""
