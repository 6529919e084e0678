import argparse
from dataclasses import replace
from pathlib import Path

from tools import shaped
from tools.shaped.shapes import SHAPES
from tools.shaped.writer import MIXES, write

parser = argparse.ArgumentParser(description=shaped.__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("shape", choices=SHAPES)
parser.add_argument("out", type=Path)
parser.add_argument("--mix", choices=MIXES, default="Q4_K_M")
parser.add_argument("--layers", type=int, help="fewer layers; for the Qwen family, a multiple of 4")
parser.add_argument("--vocab", type=int, help="a smaller vocabulary, to keep a slice's head in proportion")
parser.add_argument("--mtp", action="store_true", help="add an MTP layer (Qwen3.5 family)")
parser.add_argument("--fused", action="store_true", help="store the experts' gate and up as one tensor")
parser.add_argument("--sparse", action="store_true", help="leave the weights as a hole in the file")
args = parser.parse_args()
shape = SHAPES[args.shape]
shape = replace(shape, layers=args.layers or shape.layers, vocab=args.vocab or shape.vocab)
write(args.out, replace(shape, mtp=args.mtp, fused=args.fused), args.mix, args.sparse)
