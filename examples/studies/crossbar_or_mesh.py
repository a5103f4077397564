"""What does a mesh cost against a crossbar, as a chip gets more tiles?

It estimates BERT-base at batch 8 on a GC200 and on mesh.toml, and writes crossbar_or_mesh.html.
"""

from pathlib import Path

import plotly.graph_objects as go

import ipusim

TILES = [32**2, 48**2, 64**2, 128**2]
CHIPS = {"crossbar": "gc200", "mesh": str(Path(__file__).with_name("mesh.toml"))}

figure = go.Figure()
for (name, target), colour in zip(CHIPS.items(), ("steelblue", "darkorange"), strict=True):
    rows = ipusim.sweep("example:bert", {"target.tiles": TILES}, target=target, dims={"batch": 8}, precision="float16")
    for column, label, dash in (("cycles", name, "solid"), ("exchange_cycles", f"{name}, exchange alone", "dot")):
        cycles = [row[column] for row in rows]
        print(f"{label}:", dict(zip(TILES, cycles, strict=True)))
        figure.add_scatter(x=TILES, y=cycles, name=label, line={"color": colour, "dash": dash})

figure.update_layout(
    title="BERT-base at batch 8 in float16",
    xaxis={"title": "tiles", "type": "log", "tickvals": TILES, "tickformat": ","},
    yaxis={"title": "cycles", "type": "log", "dtick": "D2", "tickformat": ",~r"},
    template="plotly_white",
)
figure.write_html("crossbar_or_mesh.html")
