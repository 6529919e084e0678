"""Writes a GGUF with the tensor shapes of a large published model and random weights.

The engine loads, plans and times such a file like the real one. Its text is noise, so it says nothing
about answer quality, expert skew or speculative decoding.

    python -m tools.shaped 35b-a3b out.gguf --mix UD-IQ3_S --layers 8 --vocab 49152   # a slice that runs
    python -m tools.shaped 122b-a10b out.gguf --mix Q8_0 --sparse                     # for planning only
"""
