import numpy as np
import pytest
import torch
from scipy import stats

from tests.support import IS_INTERPRETED, needs_gpu, run_python
from tokenrail import BackendType, ConfigError, RequestError, kernels
from tokenrail.kernels.backends import kernels_for
from tokenrail.kernels.options import GREEDY

TARGETS = [("cpu", "cpu"), ("pytorch", "cpu"), pytest.param(("cuda", "cuda"), marks=needs_gpu)]
DTYPES = [torch.float32, torch.float16, torch.bfloat16]
FILTERS = [
    {"temperature": 0.7},
    {"top_k": 5},
    {"top_p": 0.6},
    {"min_p": 0.2},
    {"temperature": 1.5, "top_k": 12, "top_p": 0.8, "min_p": 0.05},
]


@pytest.fixture(params=[("cuda", "cpu")] if IS_INTERPRETED else TARGETS, ids="-".join)
def target(request, two_threads):
    backend, device = request.param
    # A kernel that fails its first check is replaced, and these tests would then miss the fault.
    assert backend in kernels_for(backend, torch.device(device)).__name__
    return request.param


def pack(allowed):
    padded = np.pad(allowed, ((0, 0), (0, -allowed.shape[1] % 32)))
    return torch.from_numpy(np.packbits(padded, axis=1, bitorder="little").view(np.int32))


def sample(target, logits, bitmask, **options):
    return kernels.sample(logits.to(target[1]), bitmask, backend=target[0], **options).cpu()


def random_case(rows, vocabulary, padding, share, dtype=torch.float32):
    random = np.random.default_rng(vocabulary)
    logits = torch.from_numpy(random.normal(0, 2, (rows, vocabulary + padding))).to(dtype)
    logits[:, vocabulary:] = 50
    allowed = random.random((rows, vocabulary)) < share
    allowed[:, vocabulary // 2] = True
    return logits, allowed


def expected_probabilities(logits, allowed, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0):
    weights = np.where(allowed, np.exp(logits[: len(allowed)].double().numpy() / temperature), 0)
    weights[weights < min_p * weights.max()] = 0
    order = np.argsort(-weights)
    weights[order[top_k or len(order) :]] = 0
    before = np.cumsum(weights[order]) - weights[order]
    weights[order[before >= top_p * weights.sum()]] = 0
    return weights / weights.sum()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("vocabulary", "padding"), [(33, 0), (1001, 87), (9013, 3)])
@pytest.mark.parametrize("share", [0.002, 0.96])
def test_greedy_and_masking_are_exact(target, dtype, vocabulary, padding, share):
    logits, allowed = random_case(3, vocabulary, padding, share, dtype)
    expected = logits.masked_fill(
        ~torch.from_numpy(np.pad(allowed, ((0, 0), (0, padding)))), -torch.inf
    )
    before = logits.clone()
    assert sample(target, logits, pack(allowed), temperature=0).equal(expected.float().argmax(1))
    assert logits.equal(before)
    logits = logits.to(target[1])
    kernels.apply_bitmask(logits, pack(allowed), backend=target[0])
    assert logits.cpu().equal(expected)


@pytest.mark.parametrize("width", [40_000, 40_003])
def test_greedy_gives_the_first_of_tied_tokens_in_any_block(target, width):
    logits = torch.zeros(3, width + 1)[:, 1:]
    for row, tokens in enumerate([[16_390, 32_770], [7, 16_385, 16_391], [width - 1]]):
        logits[row, tokens] = 1
    assert sample(target, logits, None, temperature=0).tolist() == [16_390, 7, width - 1]


@pytest.mark.parametrize("options", FILTERS, ids=str)
@pytest.mark.parametrize(("vocabulary", "share"), [(333, 0.96), (4500, 0.01)])
def test_each_filter_draws_from_its_distribution(target, options, vocabulary, share):
    if IS_INTERPRETED and vocabulary < 4096 and len(options) == 1:
        pytest.skip("the interpreter is slow, and the larger vocabulary covers this filter")
    draws = 80 if IS_INTERPRETED else 1500
    logits, allowed = random_case(1, vocabulary, 40, share)
    tokens = sample(
        target,
        logits.expand(draws, -1),
        pack(allowed).expand(draws, -1),
        seeds=torch.arange(draws),
        **options,
    )
    expected = draws * expected_probabilities(logits[0], allowed[0], **options)
    counts = np.bincount(tokens, minlength=vocabulary)
    assert not counts[expected == 0].any()
    is_rare = expected < 5
    bins = [np.append(values[~is_rare], values[is_rare].sum()) for values in (counts, expected)]
    assert stats.chisquare(*[values[bins[1] > 0] for values in bins]).pvalue > 1e-3


@pytest.mark.parametrize("share", [0.02, 0.7])
def test_no_masked_token_in_a_million_draws(share):
    logits, allowed = random_case(1, 601, 30, share)
    logits[0, :601][torch.from_numpy(~allowed[0])] += 20
    rows = 1_000_000
    top_p = torch.tensor([1.0, 0.9]).repeat(rows // 2)
    tokens = kernels.sample(
        logits.expand(rows, -1),
        pack(allowed).expand(rows, -1),
        top_p=top_p,
        seeds=torch.arange(rows),
    )
    assert tokens.min() >= 0
    assert allowed[0][tokens.numpy()].all()


def test_a_row_depends_only_on_its_own_options_seed_and_position(target):
    logits, allowed = random_case(4, 700, 0, 0.5)
    columns = {
        "temperature": [0.0, 1.0, 2.0, 0.5],
        "top_k": [0, 0, 40, -1],
        "top_p": [1.0, 0.9, 1.0, 1.0],
        "seeds": [5, -6, 2**62, 8],
        "positions": [0, 1, 2, 300],
    }
    together = sample(
        target, logits, pack(allowed), **{k: torch.tensor(v) for k, v in columns.items()}
    )
    for row in range(4):
        own = {name: values[row] for name, values in columns.items()}
        assert (
            sample(target, logits[row : row + 1], pack(allowed[row : row + 1]), **own)
            == together[row]
        )


@pytest.mark.parametrize("temperature", [0, 1])
def test_a_dead_row_gives_no_token(target, temperature):
    logits = torch.zeros(4, 40)
    logits[0, :2], logits[1, :2], logits[2, 0] = torch.nan, -torch.inf, torch.nan
    bitmask = torch.tensor([[3, 0], [3, 0], [3, 0], [0, 0]], dtype=torch.int32)
    assert sample(target, logits, bitmask, temperature=temperature).tolist() == [-1, -1, 1, -1]


@pytest.mark.parametrize("dtype", DTYPES)
def test_log_masses_equal_logsumexp(target, dtype):
    logits, allowed = random_case(3, 1001, 20, 0.01, dtype)
    kept = logits[:, :1001].float().masked_fill(~torch.from_numpy(allowed), -torch.inf)
    expected = torch.stack([logits.float().logsumexp(1), kept.logsumexp(1)], 1)
    backend = kernels_for(target[0], torch.device(target[1]))
    given = logits.to(target[1]), pack(allowed).to(target[1])
    tokens, masses = backend.sample_with_masses(*given, GREEDY)
    assert tokens.cpu().equal(kept.argmax(1))
    for found in (masses, backend.log_masses(*given)):
        assert torch.allclose(found.float().cpu(), expected, atol=1e-4)


@pytest.mark.parametrize(
    "options", [{"temperature": -1}, {"top_p": 0}, {"top_k": torch.zeros(3)}, {"min_p": "x"}]
)
def test_bad_options_are_refused(options):
    with pytest.raises(RequestError, match=next(iter(options))):
        kernels.sample(torch.zeros(2, 40), **options)


def test_backend_names():
    assert BackendType("GPU") is BackendType("triton") is BackendType.CUDA
    assert BackendType("Numba").display_name == "CPU (numba)"
    with pytest.raises(ConfigError, match="Did you mean 'pytorch'.*cuda, gpu, triton, cpu"):
        BackendType("pytorh")


def test_a_second_start_reuses_the_compiled_kernel():
    kernels.sample(torch.zeros(1, 40))
    program = (
        "import torch; from tokenrail import kernels; from tokenrail.kernels.cpu.sampler import "
        "_sample\n"
        "kernels.sample(torch.zeros(1, 40)); print(len(_sample.stats.cache_hits), "
        "len(_sample.stats.cache_misses))"
    )
    assert run_python("-c", program).split() == ["1", "0"]


@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_a_row_finds_its_mask_by_number(target, temperature):
    backend, device = target[0], torch.device(target[1])
    module, random = kernels_for(backend, device), np.random.default_rng(0)
    logits = torch.from_numpy(random.normal(size=(5, 300)).astype(np.float32)).to(device)
    table = pack(random.random((7, 300)) < 0.1).to(device)
    numbers = torch.tensor([6, 0, 6, 3, 1], device=device)
    options = GREEDY._replace(shared=(temperature, 0, 1.0, 0.0, 5, 0))
    numbered = options._replace(mask_rows=numbers)
    tokens, masses = module.sample_with_masses(logits, table[numbers], options)
    found = module.sample_with_masses(logits, table, numbered)
    assert found[0].tolist() == tokens.tolist() == module.sample(logits, table, numbered).tolist()
    assert found[1].tolist() == masses.tolist()
