"""The fused GPU forms of the stages, written in Pallas for Mosaic GPU."""
