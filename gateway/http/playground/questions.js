// The editor for a decision's questions.

import { fromTemplate } from "./dom.js";
import { lines } from "./fields.js";

const OPTIONS_LABELS = {
  choice: ["Options", "One a line, as name: description"],
  score: ["Levels", "One a line, lowest first"],
};

/** Returns the new question's controls. */
export function addQuestion(list, { type = "choice", instructions = "", options = "" } = {}) {
  const editor = fromTemplate("question").firstElementChild;
  const fields = editor.elements;
  const label = fields.options.closest("label");
  const fitToType = () => {
    const words = OPTIONS_LABELS[fields.type.value];
    label.hidden = fields.options.disabled = !words;
    if (words) [label.children[0].textContent, label.children[1].textContent] = words;
  };
  fields.type.value = type;
  fields.instructions.value = instructions;
  fields.options.value = options;
  fields.type.addEventListener("input", fitToType);
  fields.remove.addEventListener("click", () => {
    editor.form.elements.add.focus();
    editor.remove();
  });
  fitToType();
  list.append(editor);
  return fields;
}

export function readQuestions(list) {
  return [...list.children].map(({ elements: fields }) => {
    const type = fields.type.value;
    const options = lines(fields.options);
    return {
      type,
      instructions: fields.instructions.value,
      choices: type === "choice" ? options.map(readChoice) : undefined,
      levels: type === "score" ? options.map((label) => ({ label })) : undefined,
    };
  });
}

function readChoice(line) {
  const [, value = line, description] = line.match(/^(.+?):\s+(.+)$/) ?? [];
  return { value, description };
}
