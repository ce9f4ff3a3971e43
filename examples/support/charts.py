"""Draws a bar chart."""

import io

from PIL import Image, ImageDraw, ImageFont

WIDTH, ROW, LABELS = 640, 36, 160


def bar_chart(values: dict[str, float]) -> bytes:
    """As a PNG."""
    image = Image.new("RGB", (WIDTH, ROW * (len(values) + 1)), "white")
    draw, font = ImageDraw.Draw(image), ImageFont.load_default(16)
    scale = (WIDTH - LABELS - 80) / (max(map(abs, values.values())) or 1)
    for row, (label, value) in enumerate(values.items(), 1):
        middle, end = row * ROW, LABELS + abs(value) * scale
        draw.text((LABELS - 10, middle), label[:18], "black", font, anchor="rm")
        draw.rectangle((LABELS, middle - 12, end, middle + 12), "teal")
        draw.text((end + 10, middle), f"{value:g}", "black", font, anchor="lm")
    image.save(png := io.BytesIO(), "PNG")
    return png.getvalue()
