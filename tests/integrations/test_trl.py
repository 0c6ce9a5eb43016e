"""`rollout_func` in a real GRPOTrainer, whose own prompts are the oracle."""

import shlex

import datasets
import pytest
import transformers
import trl
from trl.chat_template_utils import qwen3_chat_template
from trl.scripts import vllm_serve

from tests.integrations import documented
from tests.support import SMOL, model_that_wishes
from tokenrail import Regex
from tokenrail.integrations.trl import rollout_func

pytestmark = pytest.mark.filterwarnings("ignore:You are using")
# Qwen3's template drops this reasoning, and the one that TRL swaps in keeps it.
CHAT = [
    {"role": "user", "content": "Hi"},
    {"role": "assistant", "reasoning_content": "A greeting.", "content": "Hello"},
    {"role": "user", "content": "Double 21."},
]
CALL = '<tool_call>\n{"name": "double", "arguments": {"number": 21}}\n</tool_call>'


def double(number: int) -> int:
    """Double a number.

    Args:
        number: The number.
    """
    return 2 * number


class Calculator:
    def reset(self, **_):
        return None

    def halve(self, number: int) -> int:
        """Halve a number.

        Args:
            number: The number.
        """
        return number // 2


class Empty:
    def reset(self, **_):
        return None


@pytest.fixture(scope="module")
def tokenizer():
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
    tokenizer.chat_template = qwen3_chat_template
    return tokenizer


def trainer_for(wish, tokenizer, folder, **options):
    settings = trl.GRPOConfig(
        folder, max_completion_length=100, use_cpu=True, bf16=False, report_to="none"
    )
    return trl.GRPOTrainer(
        model_that_wishes(wish, tokenizer),
        reward_funcs=lambda completions, **_: [0.0] * len(completions),
        args=settings,
        train_dataset=datasets.Dataset.from_dict({"prompt": [CHAT]}),
        processing_class=tokenizer,
        rollout_func=rollout_func(Regex(r"\d\d"), temperature=0),
        **options,
    )


def test_a_chat_gets_the_trainers_tools_and_template(tokenizer, tmp_path):
    trainer = trainer_for(CALL, tokenizer, tmp_path, tools=[double])
    rollouts = trainer.rollout_func([CHAT], trainer)
    assert rollouts["prompt_ids"] == trainer._tokenize_prompts([CHAT])[0]
    prompt = tokenizer.decode(rollouts["prompt_ids"][0])
    assert "Double a number" in prompt and "A greeting." in prompt
    assert tokenizer.decode(rollouts["completion_ids"][0], skip_special_tokens=True) == CALL
    assert rollouts["valid"] == [True]


def test_the_trainer_goes_on_after_a_call(tokenizer, tmp_path):
    trainer = trainer_for(CALL, tokenizer, tmp_path, tools=[double])
    # As the trainer's own sampling without vLLM, this gives no logprobs.
    trainer._generate_single_turn = lambda *_, **__: ([[2]], None, None)
    trainer._sync_tool_dicts, trainer._async_tool_dicts = [{"double": double}], [{}]
    completion_ids = trainer._generate([CHAT])[1]
    assert "<tool_response>\n42" in tokenizer.decode(completion_ids[0])


def test_each_environment_has_its_own_tools(tokenizer, tmp_path):
    factories = {"sums": Calculator, "bare": Empty}
    trainer = trainer_for("42", tokenizer, tmp_path, environment_factory=factories)
    trainer._batch_environments = ["sums", "bare", "sums"]
    rollouts = trainer.rollout_func([CHAT] * 3, trainer)
    assert rollouts["prompt_ids"] == trainer._tokenize_prompts([CHAT] * 3)[0]
    prompts = tokenizer.batch_decode(rollouts["prompt_ids"])
    assert ["Halve a number" in prompt for prompt in prompts] == [True, False, True]
    answers = tokenizer.batch_decode(rollouts["completion_ids"], skip_special_tokens=True)
    assert answers == ["42"] * 3


def test_the_documented_server_has_all_that_trl_asks_for(monkeypatch):
    monkeypatch.setattr(vllm_serve, "is_vllm_available", lambda min_version: True)
    environment, words = documented.command_with(documented.GRPO)
    # TRL's deprecated command puts what its trainers need after the user's own settings.
    wanted = vllm_serve.build_command(vllm_serve.ScriptArguments(model=SMOL))
    assert shlex.join(wanted[wanted.index("--enable-scale-out") :]) in shlex.join(words)
    assert environment == {"VLLM_SERVER_DEV_MODE": "1"}
