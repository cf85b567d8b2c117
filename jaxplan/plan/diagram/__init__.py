"""Pictures of plans: the boxes and arrows, their layout, and SVG, Mermaid and Graphviz."""
