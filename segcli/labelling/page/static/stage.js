// The canvas: zooms, pans, and draws the server's pictures with the strokes that they lack so far.

export class Stage {
  width = 0; height = 0; // of the image
  scale = 1; left = 0; top = 0; // where it lies on the canvas
  layers = {}; // each a bitmap, and the box of the image that it covers
  strokes = [];
  prompts = [];
  cursor = null;
  hidden = new Set(); // of layers

  constructor(canvas, onMove) {
    Object.assign(this, { canvas, onMove, scratch: new OffscreenCanvas(1, 1) });
    new ResizeObserver(() => this.fit()).observe(canvas);
    canvas.addEventListener("wheel", (event) => {
      event.preventDefault();
      this.zoom(Math.exp(-event.deltaY / (event.ctrlKey ? 100 : 400)), event.offsetX, event.offsetY);
    }, { passive: false });
  }

  fit() {
    const { clientWidth, clientHeight } = this.canvas;
    this.canvas.width = this.scratch.width = clientWidth * devicePixelRatio;
    this.canvas.height = this.scratch.height = clientHeight * devicePixelRatio;
    if (!this.width) return;
    this.scale = this.fitted = Math.min((clientWidth - 24) / this.width, (clientHeight - 24) / this.height);
    this.left = this.top = 0;
    this.pan((clientWidth - this.width * this.scale) / 2, (clientHeight - this.height * this.scale) / 2);
  }

  zoom(factor, x = this.canvas.clientWidth / 2, y = this.canvas.clientHeight / 2) {
    const [column, row] = this.toImage(x, y);
    this.scale = Math.min(Math.max(this.scale * factor, this.fitted / 2), Math.max(40, this.fitted));
    this.pan(x - column * this.scale - this.left, y - row * this.scale - this.top);
  }

  pan(across, down) {
    const kept = (start, side, room) => Math.min(Math.max(start, 40 - side * this.scale), room - 40);
    this.left = kept(this.left + across, this.width, this.canvas.clientWidth);
    this.top = kept(this.top + down, this.height, this.canvas.clientHeight);
    this.draw();
    this.onMove();
  }

  toImage(x, y) {
    return [(x - this.left) / this.scale, (y - this.top) / this.scale];
  }

  // The part of the image that is in view, and its size at `scale`.
  view(scale = this.scale) {
    const [left, top] = this.toImage(0, 0).map((edge) => Math.max(0, Math.floor(edge)));
    const [x, y] = this.toImage(this.canvas.clientWidth, this.canvas.clientHeight).map(Math.ceil);
    const [right, bottom] = [Math.min(x, this.width), Math.min(y, this.height)];
    return { box: [left, top, right, bottom], size: [bottom - top, right - left].map((side) => Math.ceil(side * scale)) };
  }

  draw() {
    this.frame ||= requestAnimationFrame(() => {
      this.frame = 0;
      const pen = this.#cleared(this.canvas, ["whole", "picture", "prediction"]);
      // Labels get a canvas of their own, so that the eraser rubs out only them.
      const brush = this.#cleared(this.scratch, ["labels"]);
      for (const { points, radius, color } of this.strokes) {
        brush.globalCompositeOperation = color ? "source-over" : "destination-out";
        this.#line(brush, (path) => [points[0], ...points].forEach((point) => path.lineTo(...point)), 2 * radius, color ?? "#000");
      }
      brush.globalCompositeOperation = "source-over";
      const thin = 1 / this.scale;
      this.prompts.forEach(([x, y, kind], index) => {
        const [left, top] = this.prompts[index - 1] ?? [];
        if (kind < 2) this.#line(brush, (path) => path.arc(x, y, thin, 0, 7), 6 * thin, kind ? "#1f9e83" : "#c62f2f");
        if (kind === 3) this.#line(brush, (path) => path.rect(left, top, x - left, y - top), thin, "#000");
      });
      if (this.cursor) this.#line(brush, (path) => path.arc(...this.cursor, 0, 7), thin, "#000");
      pen.resetTransform();
      pen.drawImage(this.scratch, 0, 0);
    });
  }

  #cleared(canvas, names) {
    const pen = canvas.getContext("2d");
    pen.reset();
    pen.scale(devicePixelRatio, devicePixelRatio);
    pen.transform(this.scale, 0, 0, this.scale, this.left, this.top);
    pen.imageSmoothingEnabled = this.scale < 3;
    const layers = names.map((name) => !this.hidden.has(name) && this.layers[name]);
    for (const { bitmap, box: [left, top, right, bottom] } of layers.filter((layer) => layer?.bitmap)) {
      pen.drawImage(bitmap, left, top, right - left, bottom - top);
    }
    return pen;
  }

  // With a white rim, to show on any background.
  #line(pen, trace, width, color) {
    const path = new Path2D();
    trace(path);
    for (const [lineWidth, strokeStyle] of [[width + 2 / this.scale, "#fff"], [width, color]]) {
      Object.assign(pen, { lineWidth, strokeStyle, lineCap: "round", lineJoin: "round" }).stroke(path);
    }
  }
}
