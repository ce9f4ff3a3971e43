"""Draws each cost as a share of the bare graph's."""

from html import escape

LEFT, PER_UNIT, PITCH = 290, 200, 30


def draw(rows):
    rows = [row for row in rows if row.target and row.name.endswith("against the bare graph")]
    height = PITCH * len(rows) + 60
    shapes = [f'<rect width="720" height="{height}" fill="#fff"/>']
    for index, row in enumerate(rows):
        y, end = 20 + PITCH * index, LEFT + PER_UNIT * row.ratio
        name = escape(row.name.removesuffix(", against the bare graph"))
        shapes += [
            f'<text x="{LEFT - 10}" y="{y + 14}" text-anchor="end">{name}</text>',
            f'<rect x="{LEFT}" y="{y}" width="{end - LEFT:.0f}" height="20" fill="#00806a"/>',
            f'<text x="710" y="{y + 14}" text-anchor="end">{row.ratio:.2f}</text>',
            f'<path d="M{LEFT + PER_UNIT * row.target:.0f} {y}v20" stroke="red" stroke-width="3"/>',
        ]
    bare, bottom = LEFT + PER_UNIT, height - 40
    shapes += [
        f'<path d="M{bare} 10V{bottom}" stroke="#222" stroke-dasharray="4 3"/>',
        f'<text x="{bare}" y="{bottom + 18}" text-anchor="middle">the bare graph = 1</text>',
        f'<text x="{bare + 110}" y="{bottom + 18}" fill="red">| target</text>',
    ]
    body = "\n".join(shapes)
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 720 {height}" width="720" '
        f'font-family="sans-serif" font-size="13">\n{body}\n</svg>\n'
    )
