"""The vocabularies in llama.cpp's `models` folder, against the ids that its sample files list."""

import argparse
import time
from pathlib import Path

import tokenrail
from benchmarks.report import print_table

_BETWEEN_TEXTS = "\n__ggml_vocab_test__\n"


def row_of(path: Path) -> list[object]:
    began = time.perf_counter()
    try:
        tokenizer = tokenrail.load_tokenizer(path)
    except tokenrail.ConfigError:
        return [path.stem, "refused", ""]
    seconds = time.perf_counter() - began
    texts = (
        Path(f"{path}.inp").read_bytes().decode().removesuffix(_BETWEEN_TEXTS).split(_BETWEEN_TEXTS)
    )
    listed = [[*map(int, line.split())] for line in Path(f"{path}.out").read_text().splitlines()]
    same = sum(tokenizer.encode(text) == ids for text, ids in zip(texts, listed, strict=True))
    return [path.stem, f"{same} of {len(texts)}", f"{seconds:.1f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    paths = [path.with_suffix("") for path in sorted(parser.parse_args().folder.glob("*.gguf.inp"))]
    print_table(["Vocabulary", "Texts with the same ids", "Load (s)"], map(row_of, paths))


if __name__ == "__main__":
    main()
