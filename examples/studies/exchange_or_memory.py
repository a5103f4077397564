"""Does a transformer gain more from a faster exchange, or from more memory on each tile?

It estimates BERT-base at batch 32 on variants of a GC200, and writes exchange_or_memory.html.
"""

import plotly.graph_objects as go

import ipusim

RATES = [2, 4, 8]
MEMORIES_KIB = [288, 336, 416, 624, 1024]

figure = go.Figure()
for rate in RATES:
    rows = ipusim.sweep(
        "example:bert",
        {"tile_memory_bytes": [1024 * size for size in MEMORIES_KIB]},
        overrides={"exchange.send_bytes_per_cycle": rate, "exchange.receive_bytes_per_cycle": rate},
        dims={"batch": 32},
        precision="float16",
    )
    speeds = [round(row["samples_per_second"]) if row["status"] == "fits" else None for row in rows]
    print(f"{rate:>2} bytes a cycle:", dict(zip(MEMORIES_KIB, speeds, strict=True)))
    figure.add_scatter(x=MEMORIES_KIB, y=speeds, name=str(rate))

figure.update_layout(
    title="BERT-base at batch 32 in float16, on 1,472 tiles",
    xaxis={"title": "KiB on each tile", "tickvals": MEMORIES_KIB},
    yaxis={"title": "samples a second", "rangemode": "tozero"},
    legend={"title": "exchange, in<br>bytes a cycle", "traceorder": "reversed"},
    template="plotly_white",
)
figure.write_html("exchange_or_memory.html")
