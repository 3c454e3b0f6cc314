// One slider for an episode's frames and for the line in the plot of its signals.
const USUAL_STEP_SECONDS = 1 / 30;

class EpisodePlayer extends HTMLElement {
  connectedCallback() {
    this.steps = this.dataset.steps.split(",").map(Number);
    this.axis = JSON.parse(this.dataset.axis);
    this.stepSeconds = Number(this.dataset.stepSeconds);
    [this.frame, this.slider, this.button, this.cursor] = [".frame", "input", "button", ".cursor"].map(
      (selector) => this.querySelector(selector),
    );
    this.cursor.style.top = `${100 * this.axis.top}%`;
    this.cursor.style.bottom = `${100 * (1 - this.axis.bottom)}%`;
    this.slider.addEventListener("input", () => {
      this.pause();
      this.show(this.slider.valueAsNumber);
    });
    this.button.addEventListener("click", () => (this.timer ? this.pause() : this.play()));
    this.show(this.indexAt(Number(this.dataset.shown)));
    this.preload();
  }

  address(step) {
    return new URL(`${step}.jpg`, this.frame.src).href;
  }

  async preload() {
    for (const step of this.steps) {
      await fetch(this.address(step)).then((response) => response.blob(), console.warn);
    }
  }

  indexAt(step) {
    const index = this.steps.findIndex((own) => own >= step);
    return index < 0 ? this.steps.length - 1 : index;
  }

  show(index) {
    const step = this.steps[index];
    const seconds = this.stepSeconds ? `, ${(step * this.stepSeconds).toFixed(2)} s` : "";
    this.slider.value = index;
    this.slider.ariaValueText = this.querySelector("output").value = `step ${step}${seconds}`;
    this.frame.src = this.address(step);
    // The validator's episode may be the longer one, and the plot is the agent's.
    const plotted = Math.min(step, Number(this.dataset.last));
    this.cursor.style.left = `${100 * (this.axis.start + plotted * this.axis.per_step)}%`;
    const view = this.querySelector(".scroll");
    view.scrollLeft = this.cursor.offsetLeft - view.clientWidth / 2;
  }

  play() {
    const last = this.steps.length - 1;
    const first = this.steps[this.slider.valueAsNumber < last ? this.slider.valueAsNumber : 0];
    const began = performance.now();
    this.button.textContent = "Pause";
    this.timer = setInterval(() => {
      const seconds = (performance.now() - began) / 1000;
      const index = this.indexAt(first + seconds / (this.stepSeconds || USUAL_STEP_SECONDS));
      this.show(index);
      if (index === last) this.pause();
    }, 1000 * USUAL_STEP_SECONDS);
  }

  pause() {
    clearInterval(this.timer);
    this.timer = null;
    this.button.textContent = "Play";
  }
}

customElements.define("episode-player", EpisodePlayer);
