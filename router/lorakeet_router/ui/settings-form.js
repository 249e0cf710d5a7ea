// What has been typed into one pool's settings, and the saving of it.

import { describeFailedChange, json } from "./api.js";
import { announce } from "./dom.js";
import { asInput, lacksUnit } from "./setting-field.js";

const UNCHANGED = "Nothing was changed.";
const trimmed = (value) => (typeof value === "string" ? value.trim() : value);

export class SettingsForm {
  /** The pool as the router last described it. */
  pool;
  drafts = {};
  errors = {};
  failure = null;
  isSaving = false;
  isAskingToReset = false;
  /** Counts the saves, since an answer from before one would undo it on the screen. */
  saves = 0;
  #redraw;
  #queue = Promise.resolve();
  #isEdited = false;

  constructor(redraw) {
    this.#redraw = redraw;
  }

  fieldId(key) {
    return `${this.pool.name}-${key}`;
  }

  edit(key, value) {
    this.drafts[key] = value;
    this.#isEdited = true;
    delete this.errors[key];
    if (!Object.keys(this.errors).length) this.failure = null;
    // During a save, the old value is a change too.
    if (!this.isSaving) this.#dropIdleDrafts();
    this.#redraw();
  }

  discard() {
    const [first] = Object.keys(this.drafts);
    Object.assign(this, { drafts: {}, errors: {}, failure: null });
    this.#redraw();
    this.#focus(first);
  }

  apply() {
    if (this.isSaving && !this.#isEdited) return;
    this.#isEdited = false;
    this.#inTurn(() => {
      const drafts = Object.entries(this.drafts).map(([key, value]) => [key, trimmed(value)]);
      const changes = Object.fromEntries(drafts);
      const bare = this.pool.settings.filter((setting) => lacksUnit(setting, changes[setting.key]));
      if (!bare.length) return drafts.length > 0 && this.#save(changes);
      this.errors = Object.fromEntries(bare.map(({ key }) => [key, `${changes[key]} needs a unit.`]));
      this.failure = UNCHANGED;
      this.#redraw();
      this.#focus(bare[0].key);
    });
  }

  reset(keys) {
    this.isAskingToReset = false;
    this.#inTurn(() => this.#save(Object.fromEntries(keys.map((key) => [key, null]))));
  }

  /** What is asked for during a save follows it. */
  #inTurn(action) {
    this.#queue = this.#queue.then(action).catch(reportError);
  }

  async #save(changes) {
    const keys = Object.keys(changes);
    const sent = { ...this.drafts };
    const isUntouched = (key) => this.drafts[key] === sent[key];
    const focused = document.activeElement;
    let refused;
    Object.assign(this, { errors: {}, failure: null, isSaving: true });
    this.#redraw();
    try {
      const path = `settings/${encodeURIComponent(this.pool.name)}`;
      const { pools } = await json(path, { method: "PATCH", body: changes });
      this.pool = pools.find(({ name }) => name === this.pool.name) ?? this.pool;
      this.saves += 1;
      for (const key of keys.filter(isUntouched)) delete this.drafts[key];
      announce(`Saved ${keys.join(", ")}.`);
    } catch (failure) {
      const causes = failure.fields ?? {};
      const fields = this.pool.settings.map(({ key }) => key).filter((key) => key in causes);
      const standing = fields.filter(isUntouched);
      this.errors = Object.fromEntries(standing.map((key) => [key, causes[key]]));
      this.failure = fields.length ? UNCHANGED : describeFailedChange(failure);
      [refused] = standing;
    }
    this.isSaving = false;
    this.#dropIdleDrafts();
    this.#redraw();
    // Moving the focus would send the rest of what is being typed to another field.
    const isTyping = !Object.keys(this.drafts).every(isUntouched);
    if (document.activeElement === document.body) this.#focus(refused ?? keys[0]);
    else if (document.activeElement === focused && !isTyping) this.#focus(refused);
  }

  #dropIdleDrafts() {
    for (const setting of this.pool.settings) {
      if (this.drafts[setting.key] === asInput(setting)) delete this.drafts[setting.key];
    }
  }

  #focus(key) {
    document.getElementById(this.fieldId(key))?.focus({ preventScroll: !this.failure });
  }
}
