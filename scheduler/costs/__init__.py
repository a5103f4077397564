"""The one price list: cycles, memory and the timeline of a schedule."""
