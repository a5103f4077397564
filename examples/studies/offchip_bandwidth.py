"""How fast must off-chip memory be, for a decoder whose weights do not fit on the tiles?

It estimates a token of the 1.1-billion-parameter Llama in decoder.json on one GC200, and writes offchip_bandwidth.html.
"""

from pathlib import Path

from plotly.subplots import make_subplots

import ipusim

RATES_GB = [6, 40, 250, 1600]
WEIGHTS = {"float16": "none", "int4": "int4"}
PANELS = {"time_per_token_seconds": "milliseconds for a token", "joules_per_sample": "millijoules for a token"}

figure = make_subplots(cols=len(PANELS), horizontal_spacing=0.13)
for (name, quantize), colour in zip(WEIGHTS.items(), ("steelblue", "darkorange"), strict=True):
    rows = ipusim.sweep(
        str(Path(__file__).with_name("decoder.json")),
        {"offchip.bytes_per_second": [1e9 * rate for rate in RATES_GB]},
        generate={"context": 256, "prompt_tokens": 1},
        offload="weights",
        quantize=quantize,
    )
    for panel, (column, title) in enumerate(PANELS.items(), 1):
        values = [round(1000 * row[column], 1) for row in rows]
        print(f"{name}, {title}:", dict(zip(RATES_GB, values, strict=True)))
        figure.add_scatter(x=RATES_GB, y=values, name=name, line_color=colour, showlegend=panel == 1, row=1, col=panel)
        figure.update_yaxes(title=title, type="log", dtick="D2", tickformat=",~r", col=panel)

figure.update_xaxes(title="off-chip memory, in GB/s", type="log", tickvals=RATES_GB)
figure.update_layout(title="Decoding with streamed weights", legend_title="weights", template="plotly_white")
figure.write_html("offchip_bandwidth.html")
