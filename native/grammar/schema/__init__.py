"""JSON Schema to llguidance's Lark. Its own compiler fixes the order of properties, and fails on a whole schema."""
