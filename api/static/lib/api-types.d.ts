// The fields of the API's responses that the page reads. Only the type checker loads this file.

export type Coordinates = Record<string, number>;
export type Position = number[];
export type Failure = { image: string; cause: string };
export type Placement = {
  coordinates: Coordinates;
  origin: "anchor" | "placed";
  radius: number | null;
  novelty: number;
};
export type ImageInfo = {
  image: string;
  state: string;
  cause?: string;
  placement?: Placement;
  tags?: { tags: string[] };
};
export type Score = Record<"mee" | "r2" | "answer_accuracy" | "rating_correlation", number | null>;
export type CollectionInfo = { name: string; model: number | null };
export type MapAxis = { label: string; origin: number[]; direction: number[] };
export type MapInfo = {
  model: number;
  dimensions: string[];
  projection: MapAxis[];
  axes: number[];
  warning?: string;
};

export interface ModelInfo {
  number: number;
  state: "active" | "placing" | "previous" | "kept";
  recipe: string;
  dimensions: string[];
  anchors: number;
  learned: boolean;
  verdict: string;
  held_out: Score;
}

export interface TrainingInfo {
  id: number;
  state: string;
  done: number;
  total: number;
  cause?: string;
  model?: ModelInfo;
}

export interface Status {
  images: { total: number; placed: number; waiting: number; failed: number };
  anchors: number;
  sources: { cause?: string; refused: Failure[] }[];
  warnings: string[];
  blocked?: string;
  model?: ModelInfo;
  tagger?: { number: number; held_out: { tag: string }[] };
  training?: TrainingInfo;
}
