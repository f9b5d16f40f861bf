"""Operations on all the crossbars of a model, by path."""
