from detkit.data.pixel_range import PixelFacts, Span

__all__ = ["PixelFacts", "Span"]
