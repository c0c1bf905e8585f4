"""Each command is the method of the same name. Its module is imported only when it is run, or its help is shown."""

from cyclopts import App

_COMMANDS = {
    "finetune": ("training:finetune", "Train a model on some data, and print the result's name."),
    "run": ("training:run", "Check a recipe whole, and do those of its steps that are not done yet."),
    "demo": ("training:demo", "Teach a small model to turn support messages into JSON, and grade it before and after."),
    "generate": ("sampling:generate", "Print a model's answers to some prompts."),
    "logprobs": ("sampling:logprobs", "Print the log-probability of each continuation of a prompt."),
    "score": ("sampling:score", "Print a reward model's score for each answer to a prompt."),
    "inference": (
        "sampling:inference",
        "Answer every row of some data, and print the rows as JSON Lines. With --output or --name, a rerun resumes.",
    ),
    "cost": (
        "sampling:cost",
        "Print what inference on some data would cost, and how long it would take at the rate limit.",
    ),
    "chat": ("sampling:chat", "Talk with a model."),
    "serve": ("sampling:serve", "Run an OpenAI-compatible server on the built-in engine."),
    "benchmark": ("grading:benchmark", "Grade a model on a task."),
    "grade": ("grading:grade", "Grade saved answers, without sampling."),
    "compare": ("grading:compare", "Grade several models on one task, and say which differences are more than noise."),
    "evaluate": ("grading:evaluate", "Print a model's moral profile."),
    "data": (
        "data:data",
        "Check every row of some data, and show what was understood, with lengths, duplicates and overlap.",
    ),
    "list": ("shelf:list_models", "List the models and unfinished runs that are kept here."),
    "show": ("shelf:show_model", "Print a model's lineage, with the data and options of each run, and its scores."),
    "report": ("shelf:report", "Write one HTML page of the models' training and benchmarks, and print its path."),
    "save-permanent": (
        "shelf:save_permanent",
        "Copy a model to the save path, where it needs no other folder, and print the copy's path.",
    ),
    "export": (
        "exporting:export",
        "Write a model as one transformers folder, or as GGUF with a Modelfile, and print its path.",
    ),
    "push-to-hub": ("exporting:push_to_hub", "Upload a model with its card to the hub, and print its address."),
}

app = App(
    name="tutelage",
    help="Fine-tune a language model on your own file, sample from it and grade it.",
    help_format="plaintext",
    suppress_keyboard_interrupt=False,
)
for _name, (_place, _help) in _COMMANDS.items():
    app.command(f"tutelage.cli.{_place}", name=_name, help=_help)
