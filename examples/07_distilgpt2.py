"""Fine-tune distilgpt2 with AdamW, gradient accumulation and padded batches.

It needs transformers: pip install ".[transformers]". The default text is the docstrings of
Python's standard library. With --tiny, nothing is downloaded.
"""

import argparse
import ast
import re
import sys
import sysconfig
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor
from tqdm import trange
from transformers import AutoTokenizer, ByT5Tokenizer, GPT2Config, GPT2LMHeadModel

from cockpit import Cockpit
from cockpit.quantities import GradHist2d, HessMaxEV, HessTrace, TICTrace, configuration

MODEL = "distilbert/distilgpt2"
IGNORED = -100  # The label that transformers leaves out of the loss.

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--text", type=Path, metavar="FILE", help="UTF-8; a paragraph is a sample")
parser.add_argument("--tiny", action="store_true", help="a small random model that reads bytes")
parser.add_argument("--steps", type=int, default=42)
parser.add_argument("--micro-batches", type=int, default=8, help="per step")
parser.add_argument("--batch-size", type=int, default=8, help="of a micro-batch")
parser.add_argument("--tokens", type=int, default=64, help="per sample, with padding")
parser.add_argument("--lr", type=float, default=5e-5)
parser.add_argument("--track-interval", type=int, default=2)
parser.add_argument("--curvature-interval", type=int, default=20, help="0 for economy alone")
parser.add_argument("--probes", type=int, default=4, help="of the Hessian's trace")
parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
parser.add_argument("--out", type=Path, default="runs/distilgpt2")
args = parser.parse_args()


def docstrings() -> str:
    """Those of a few well-documented modules, read from their source."""
    library = Path(sysconfig.get_path("stdlib"))
    modules = ("argparse", "difflib", "inspect", "ipaddress", "smtplib", "statistics", "threading")
    trees = (ast.parse((library / f"{name}.py").read_bytes()) for name in modules)
    nodes = (node for tree in trees for node in ast.walk(tree))
    documented = (node for node in nodes if isinstance(node, ast.ClassDef | ast.FunctionDef))
    return "\n\n".join(filter(None, map(ast.get_docstring, documented)))


def read_paragraphs() -> list[str]:
    try:
        text = args.text.read_text(encoding="utf-8-sig") if args.text else docstrings()
    except (OSError, UnicodeDecodeError) as error:
        sys.exit(f"error: {args.text} cannot be read as UTF-8 text: {error}")
    paragraphs = (" ".join(block.split()) for block in re.split(r"\n\s*\n", text))
    # A single token leaves nothing to predict. Repeats would leak into the validation set.
    found = list(dict.fromkeys(paragraph for paragraph in paragraphs if " " in paragraph))
    if len(found) < 10:
        sys.exit(f"error: {args.text} needs 10 paragraphs between blank lines; it has {len(found)}")
    return found


def load_model() -> tuple[GPT2LMHeadModel, Callable[..., dict[str, Tensor]]]:
    if args.tiny:
        tokenizer = ByT5Tokenizer(extra_ids=0)
        end = tokenizer.eos_token_id
        sizes = {"n_positions": args.tokens, "n_embd": 32, "n_layer": 2, "n_head": 2}
        config = GPT2Config(vocab_size=len(tokenizer), bos_token_id=end, eos_token_id=end, **sizes)
        return GPT2LMHeadModel(config), tokenizer
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    tokenizer.pad_token = tokenizer.eos_token
    return GPT2LMHeadModel.from_pretrained(MODEL), tokenizer


def micro_batches(rows: Tensor) -> list[dict[str, Tensor]]:
    return [{k: v[part] for k, v in samples.items()} for part in rows.split(args.batch_size)]


def predicted_tokens(rows: Tensor) -> int:
    return int((samples["labels"][rows, 1:] != IGNORED).sum())


@torch.no_grad()
def evaluate(rows: Tensor) -> dict[str, float]:
    model.eval()
    count, loss, correct = predicted_tokens(rows), 0.0, 0
    for batch in micro_batches(rows):
        output = model(**batch, num_items_in_batch=count)
        loss += output.loss.item()
        correct += int((output.logits[:, :-1].argmax(-1) == batch["labels"][:, 1:]).sum())
    model.train()
    return {"valid_loss": loss, "valid_accuracy": correct / count}


torch.manual_seed(0)
paragraphs = read_paragraphs()
model, tokenizer = load_model()
model.config.use_cache = False
model.to(args.device).train()

encoded = tokenizer(
    paragraphs, max_length=args.tokens, padding="max_length", truncation=True, return_tensors="pt"
)
samples = {key: encoded[key].to(args.device) for key in ("input_ids", "attention_mask")}
samples["labels"] = samples["input_ids"].masked_fill(samples["attention_mask"] == 0, IGNORED)
valid, train = torch.randperm(len(paragraphs)).tensor_split([min(len(paragraphs) // 10, 64)])

optimizer = torch.optim.AdamW(model.parameters(), lr=args.lr)
scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.1, args.steps)

quantities = configuration("economy")
if sparse := args.curvature_interval:
    # Each Hessian product takes several passes over all micro-batches.
    quantities += [
        GradHist2d(sparse),
        HessMaxEV(sparse),
        HessTrace(sparse, probes=args.probes),
        TICTrace(sparse, probes=args.probes),
    ]
cockpit = Cockpit(
    model, args.out / "distilgpt2", args.track_interval, quantities=quantities, optimizer=optimizer
)
cockpit.log(0, **evaluate(valid))

for step in trange(args.steps):
    rows = train[torch.randperm(len(train))[: args.micro_batches * args.batch_size]]
    # Dividing by the step's tokens makes the micro-batches' losses add up to their mean.
    batches, count = micro_batches(rows), predicted_tokens(rows)
    optimizer.zero_grad()
    for batch in batches:
        loss = model(**batch, num_items_in_batch=count).loss
        with cockpit(step, last=batch is batches[-1]):
            loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    scheduler.step()
    if (step + 1) % 10 == 0 or step + 1 == args.steps:
        cockpit.log(step + 1, **evaluate(valid))

cockpit.explain()
cockpit.close()
cockpit.plot(show_plot=False, save_plot=True)
print(f"Wrote distilgpt2.json and distilgpt2__primary.png to {args.out}")
