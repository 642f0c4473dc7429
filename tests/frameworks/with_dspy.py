import os

import dspy

lm = dspy.LM("openai/gpt-4.1", api_base=os.environ["OPENAI_BASE_URL"], cache=False)


def call_model(text):
    (answer,) = lm(text)
    return answer["text"] if isinstance(answer, dict) else answer


class Researcher(dspy.Module):
    def forward(self, city):
        return call_model(f"{call_model(city)} And then?")


def research(city: str) -> str:
    """Asks a researcher."""
    return Researcher()(city=city)


class Planner(dspy.Module):
    def forward(self, question):
        return call_model(f"{call_model(question)} {dspy.Tool(research)(city='Oslo')}")


print(Planner()(question="Where to?"))
