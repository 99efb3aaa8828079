"""A Llama of two small layers with random weights, and text for it, in the files that the fine-tuning stacks read."""

import json
import random
import shutil

WORDS = [f"w{number}" for number in range(60)]
_TEMPLATE = "{% for message in messages %}{{ message['content'] }} {% endfor %}"


def write_model(folder):
    import tokenizers
    import transformers

    names = ["<pad>", "</s>", "<unk>", "<s>", *WORDS]
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({name: n for n, name in enumerate(names)}, "<unk>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    special = {"pad_token": "<pad>", "eos_token": "</s>", "unk_token": "<unk>", "bos_token": "<s>"}
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, chat_template=_TEMPLATE, **special).save_pretrained(
        folder
    )
    transformers.set_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=len(names), pad_token_id=0, eos_token_id=1, bos_token_id=3, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    (folder / "model.safetensors").chmod(0o644)  # a pod runs as another user


def write_data(folder, *columns):
    generator = random.Random(0)
    folder.mkdir()
    for split, count in (("train", 83), ("test", 14)):
        rows = [
            {column: " " + " ".join(generator.choices(WORDS, k=generator.randint(3, 9))) for column in columns}
            for _ in range(count)
        ]
        (folder / f"{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def prepare(run, *columns):
    """Puts the model, the data and the onlooker in a run's folder."""
    write_model(run.folder / "model")
    write_data(run.folder / "data", *columns)
    shutil.copy(run.folder / "onlooker.py", run.folder / "sitecustomize.py")
