"""Charts that are drawn with Matplotlib, and can be saved as PNG, SVG or HTML."""
