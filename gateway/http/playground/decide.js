// Typed questions about one state.

import { fetchJson } from "./api.js";
import { element } from "./dom.js";
import { budgetSlider } from "./fields.js";
import { deciders } from "./models.js";
import { addQuestion, readQuestions } from "./questions.js";
import { bars, thought } from "./views.js";

const EXAMPLES = [
  {
    type: "choice",
    instructions: "Which team should handle this?",
    options: [
      "billing: Charges and refunds",
      "shipping: Parcels and delivery",
      "accounts: Passwords and signing in",
    ].join("\n"),
  },
  { type: "predicate", instructions: "Does the customer want money back?" },
];

export function decide({ fields, output }) {
  const budget = budgetSlider(fields.budget, 0);
  const list = fields.add.form.querySelector(".questions");
  for (const example of EXAMPLES) addQuestion(list, example);
  fields.add.addEventListener("click", () => addQuestion(list).instructions.focus());

  function request() {
    const body = {
      input: fields.state.value,
      questions: readQuestions(list),
      reasoning_budget: budget(),
    };
    return { path: "/decisions", body };
  }

  async function run(sent, signal) {
    output.replaceChildren();
    const { answers, model, readout, usage } = await fetchJson(sent, signal);
    output.append(...answers.map((answer, at) => answerView(sent.body.questions[at], answer)));
    return [model, `${readout} readout`, `${usage.input_tokens} tokens in`];
  }

  return { models: deciders, request, run };
}

function answerView(question, answer) {
  const figures = ["score", "confidence"]
    .filter((name) => name in answer)
    .map((name) => `${name} ${answer[name].toFixed(2)}`);
  const title = element(
    "h2",
    "",
    question.instructions,
    " ",
    element("small", "", figures.join(", ")),
  );
  return element("section", "decision", title, thought(answer.reasoning), bars(rows(answer)));
}

function rows({ type, probability, probabilities }) {
  if (type === "predicate") {
    return [
      { label: "Yes", value: probability },
      { label: "No", value: 1 - probability },
    ];
  }
  return probabilities.map((each) => ({
    label: type === "score" ? `${each.value}: ${each.label}` : each.value,
    value: each.probability,
  }));
}
