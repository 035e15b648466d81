// The settings form. It sends only the fields that were edited, as one change.

function settingsForm(root, send) {
  const section = root.querySelector(".gd-settings");
  const form = section.querySelector("form");
  const status = form.querySelector("[role=status]");

  function edits() {
    const change = {};
    for (const input of form.querySelectorAll("input")) {
      if (input.value === input.defaultValue) continue;
      const { setting, function: name } = input.dataset;
      // This object has no prototype, because a function may have any name, even "__proto__".
      const target = name === undefined ? change : ((change.functions ??= Object.create(null))[name] ??= {});
      target[setting] = input.value;
    }
    return change;
  }

  function say(text, isBad) {
    status.textContent = text;
    status.classList.toggle("gd-bad", Boolean(isBad));
  }

  form.oninput = () => say("");
  form.onsubmit = async (event) => {
    event.preventDefault();
    const change = edits();
    if (!Object.keys(change).length) return say("Nothing has been edited.");
    const answer = await send({ change });
    if (answer?.refusal === undefined) return say("The app did not answer, so it may not have changed.", true);
    if (answer.refusal) return say(`Nothing was changed. ${answer.refusal}`, true);
    form.reset();
    say("Applied.");
  };
  section.ontoggle = () => send({});
  return { isOpen: () => section.open };
}
