"""The stand-in, with what OpenAI's documents say of its refusals, log-probabilities and batches."""

import json
from email.parser import BytesParser

from benchmarks.remote.stand_in import Reply, StandIn, prompt_of, refusal

KEY = "sk-test-0123456789abcdef"


class OpenAiDouble(StandIn):
    def __enter__(self):
        self.unsupported = {}  # field -> the values that it takes
        self.trouble = lambda body: None  # may give a reply in place of the answer
        self.files, self.batches, self.polls_needed, self.loses_a_creation = {}, {}, 1, False
        return super().__enter__()

    @property
    def bodies(self):
        return [body for _, body, _ in self.requests]

    def complete(self, body):
        for name, taken in (self.unsupported | {"max_tokens": ()} if "messages" in body else self.unsupported).items():
            if name in body and body[name] not in taken:
                return refusal(400, f"Unsupported parameter: '{name}'", "unsupported_parameter", name)
        if len(body.get("stop", ())) > 4:
            return refusal(400, "Invalid 'stop': array too long", "array_above_max_length", "stop")
        return self.trouble(body) or super().complete(body)

    def route(self, method, path, content, headers):
        match method, path.partition("?")[0].split("/")[1:]:
            case "POST", ["files"]:
                form = BytesParser().parsebytes(f"content-type: {headers['content-type']}\n\n".encode() + content)
                return Reply(
                    {"id": self._store(next(part for part in form.walk() if part.get_filename()).get_payload())}
                )
            case "GET", ["files", name, "content"]:
                return Reply(self.files[name].encode())
            case "DELETE", ["files", name]:
                self.files[name] = None
                return Reply({"id": name, "deleted": True})
            case "POST", ["batches"]:
                name = f"batch_{len(self.batches)}"
                self.batches[name] = json.loads(content) | {"id": name, "status": "in_progress", "polls": 0}
                is_lost, self.loses_a_creation = self.loses_a_creation, False
                return Reply(None if is_lost else self.batches[name])
            case "GET", ["batches"]:
                return Reply({"data": list(self.batches.values())})
            case "GET", ["batches", name]:
                return Reply(self._polled(self.batches[name]))
        return super().route(method, path, content, headers)

    def _store(self, text):
        self.files[name := f"file-{len(self.files)}"] = text
        return name

    def _polled(self, batch):
        batch["polls"] += 1
        if batch["status"] == "in_progress" and batch["polls"] >= self.polls_needed:
            results = {True: [], False: []}
            for request in map(json.loads, reversed(self.files[batch["input_file_id"]].splitlines())):
                assert request["url"] == batch["endpoint"] and prompt_of(request["body"])
                reply = self.complete(request["body"])
                result = {"custom_id": request["custom_id"], "response": {"body": reply.content}, "error": None}
                results[reply.status == 200].append(json.dumps(result) + "\n")
            batch["output_file_id"], batch["error_file_id"] = (self._store("".join(own)) for own in results.values())
            batch["status"] = "completed"
        return batch
