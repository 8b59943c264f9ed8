// Reads the controls that several panels have. `undefined` leaves a field out of the request.

export const NO_CAP = -1;
const BUDGETS = [0, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096, NO_CAP];

export function lines(textarea) {
  return textarea.value
    .split("\n")
    .map((line) => line.trim())
    .filter(Boolean);
}

export function number(input) {
  return input.value === "" ? undefined : input.valueAsNumber;
}

/** Sets up a slider, and returns its reader. `unasked` is what the server does without the field. */
export function budgetSlider(slider, unasked) {
  const describe = () => {
    const budget = BUDGETS[slider.value];
    const words = { 0: "No thinking", [NO_CAP]: "No cap" }[budget] ?? `${budget} tokens`;
    slider.previousElementSibling.textContent = words;
    slider.setAttribute("aria-valuetext", words);
  };
  slider.max = BUDGETS.length - 1;
  slider.value = BUDGETS.indexOf(unasked);
  slider.addEventListener("input", describe);
  describe();
  return () => (BUDGETS[slider.value] === unasked ? undefined : BUDGETS[slider.value]);
}
